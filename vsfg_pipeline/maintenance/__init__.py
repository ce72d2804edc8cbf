"""Backup, restore, relocation and upkeep of a workspace."""
