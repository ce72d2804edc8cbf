# Birds at a station, on one ordinary computer. These are vsfg's defaults, so there is nothing to override.
