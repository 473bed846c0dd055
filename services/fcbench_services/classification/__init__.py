"""Features to scores: kernels and classifiers."""
