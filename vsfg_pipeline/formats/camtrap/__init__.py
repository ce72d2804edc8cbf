"""Import and export Camtrap DP, the exchange standard for camera-trap data that GBIF reads."""
