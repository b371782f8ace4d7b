"""Train a low-rank Gaussian by gradient descent in torch."""

import torch

import lrdgauss as lg


def main():
    rng = torch.Generator().manual_seed(0)
    dim, rank = 50, 3
    true_model = lg.LRDMvNormal(torch.ones(dim), torch.randn(dim, rank, generator=rng), 0.5)
    train, test = true_model.sample(2000, rng=rng), true_model.sample(2000, rng=rng)

    mean = torch.zeros(dim, requires_grad=True)
    factor = (0.1 * torch.randn(dim, rank, generator=rng)).requires_grad_()
    log_diag = torch.zeros(dim, requires_grad=True)
    optimizer = torch.optim.Adam([mean, factor, log_diag], lr=0.05)
    for _ in range(200):
        # A distribution keeps the parameters that it was built from, so build one at each step.
        model = lg.LRDMvNormal(mean, factor, log_diag.exp())
        loss = -model.logpdf(train).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with torch.no_grad():
        print(f"Held-out log-likelihood of the trained model: {model.logpdf(test).mean():.2f}")
        print(f"Held-out log-likelihood of the true model: {true_model.logpdf(test).mean():.2f}")
        print(f"KL divergence from the true model: {lg.kl_divergence(true_model, model):.3f}")


if __name__ == "__main__":
    main()
