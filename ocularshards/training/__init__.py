"""Recipes, the step, the loop and checkpoints."""
