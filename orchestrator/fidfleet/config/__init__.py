"""What a user asks for: options, settings, and the text files that go with them."""
