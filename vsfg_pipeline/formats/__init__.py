"""Importers and exporters for camera-trap file formats, one module per format."""
