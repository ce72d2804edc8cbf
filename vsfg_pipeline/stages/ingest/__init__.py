"""Stage 1: scans, decodes, detects and crops the files of a batch."""
