"""From a TileLang program to a launch on a GPU. The emulator shares all but the driver."""
