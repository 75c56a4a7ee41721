"""One short file for each architecture. None imports torch: the front end reads them too."""
