"""The science of fcbench: scikit-learn estimators, and the gRPC services around them."""
