# C4, the cleaned English part.
path: allenai/c4
name: en
