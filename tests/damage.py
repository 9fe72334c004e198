"""What happens to stored files."""

HARMS = ("cut", "zeroed", "one bit", "missing")


def damage(path, harm, rng):
    """Change the file at a place that `rng` chooses. It must not be empty, or all zeros."""
    content = bytearray(path.read_bytes())
    place = rng.randrange(len(content.rstrip(b"\0")))
    if harm == "missing":
        path.unlink()
        return
    if harm == "cut":
        del content[place:]
    elif harm == "zeroed":
        content[place:] = bytes(len(content) - place)
    else:
        content[place] ^= 1 << rng.randrange(8)
    path.write_bytes(content)
