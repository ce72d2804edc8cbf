"""Stage 3: whole-lake tables of files, visits, duplicates and static objects."""
