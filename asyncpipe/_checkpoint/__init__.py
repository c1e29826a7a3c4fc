"""What a saved state is made of: marks, replay logs, their schemas, and the envelope around them."""
