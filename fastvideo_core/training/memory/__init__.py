"""How much memory a rank needs, and the plan that makes it fit."""
