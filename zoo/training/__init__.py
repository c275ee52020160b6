"""Recipes at work: stages, the one training loop, teachers, temperatures and soups."""
