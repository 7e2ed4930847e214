"""Name, pin and fetch a source model, from the Hugging Face hub, a folder or S3."""
