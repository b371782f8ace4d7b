"""The scikit-learn estimators, with their scoring methods and progress bar."""
