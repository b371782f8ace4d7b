"""Classifier, regressor and imputer: scikit-learn meta-estimators for any mixture estimator."""
