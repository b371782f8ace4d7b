site_name: lrdgauss
site_description: Dense and low-rank Gaussians, linear-Gaussian models and mixtures

theme:
  variant: classic
  font: false # The site fetches nothing from other hosts.
  palette:
    primary: blue grey
  features: [navigation.footer, navigation.indexes, toc.follow]
extra_css: [style.css]
watch: [lrdgauss]

markdown_extensions:
  - attr_list
  - docs.extension
  - tables
  - toc: { permalink: true }
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.snippets: { base_path: [docs], check_paths: true }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            # Parameters are described by their shapes, often with nothing more to say.
            docstring_options: { warnings: false }
            extensions: [griffe_inherited_docstrings]
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guide:
      - guide/distributions.md
      - guide/names.md
      - guide/linear-gaussian.md
      - guide/fitting.md
      - guide/factors.md
      - guide/meta-estimators.md
      - guide/heavy-tails.md
      - guide/missing-values.md
      - guide/singular.md
      - guide/large-data.md
      - guide/saving.md
  - examples.md
  - lecture.md
  - Reference:
      - reference/gaussians.md
      - reference/mixtures.md
      - reference/linear-gaussian.md
      - reference/estimators.md
      - reference/functions.md
      - reference/plot.md
      - reference/base-classes.md
  - Derivations:
      - derivations/index.md
      - derivations/audit.md
      - derivations/density.md
      - derivations/geometry.md
      - derivations/partition.md
      - derivations/linear-gaussian.md
      - derivations/low-rank.md
      - derivations/rotation.md
      - derivations/information.md
      - derivations/spiked.md
      - derivations/singular.md
      - derivations/mixtures.md
      - derivations/estimation.md
      - derivations/em.md
      - derivations/factor-analysis.md
      - derivations/subspace.md
      - derivations/shrinkage.md
      - derivations/missing.md
      - derivations/student.md
      - derivations/selection.md
      - derivations/classes.md
      - derivations/operations.md
      - derivations/source.md
  - Backends: backends.md
  - Accuracy: accuracy.md
  - Performance: performance.md
  - limits.md
  - migrating.md
  - contributing.md
