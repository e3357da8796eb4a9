"""What is checked or estimated before a long job: the machine, the model, a first config and its hours."""
