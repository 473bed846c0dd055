"""Version 1 of the contract. `make protos` regenerates the stubs."""
