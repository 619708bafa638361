"""Models, threats and the machinery that every attack runs on. Needs torch alone."""
