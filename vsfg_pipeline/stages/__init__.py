"""The pipeline, one package for each stage. In the order of the data:

ingest, embedding, curation, labels, training, indexing, reporting.

Each stage declares its assets in `assets.py` and imports only from earlier stages.
"""
