# A short text that ships with prep, one document a paragraph.
path: ${prep_data:quickstart.txt}
document: paragraph
