"""Turn a proven checkpoint into a release: gate it, assemble it, report on it and deliver it."""
