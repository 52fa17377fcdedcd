"""The methods that the paper compares against, one per file. `policies.POLICIES` registers them."""
