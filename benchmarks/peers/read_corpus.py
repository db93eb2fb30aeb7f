"""prep's readers alone, with all columns. It keeps nothing."""

import sys

from prep.text.batch import ReadOptions
from prep.text.corpus import Corpus
from prep.text.files import find_files

for _ in Corpus(find_files([sys.argv[1]]), ReadOptions(all_columns=True)).read(int(sys.argv[2])):
    pass
