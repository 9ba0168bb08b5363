"""What the library adds to TileLang's language: control flow, inline PTX, and a kernel's requirements."""
