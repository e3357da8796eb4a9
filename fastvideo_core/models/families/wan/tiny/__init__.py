"""A Wan model small enough to ship, and the recipe that trains it."""
