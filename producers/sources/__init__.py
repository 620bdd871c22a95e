"""Video files, image directories, MOTChallenge sequences and network cameras."""
