"""`fvflow judge`: a student's videos against its teacher's, as distributions."""
