"""The words and passages that span Python's language reference, from a sparse matrix.

The text (Python Software Foundation) ships with Python.
"""

from pydoc_data.topics import topics

from sklearn.feature_extraction.text import TfidfVectorizer

import jaxcur

paragraphs = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
passages = sorted(paragraph for paragraph in paragraphs if len(paragraph) > 200)
vectorizer = TfidfVectorizer(stop_words="english", token_pattern=r"\b[a-z]{3,}\b", min_df=2)
A = vectorizer.fit_transform(passages)
print(f"{A.shape[0]} passages, {A.shape[1]} words, {A.nnz} entries")

d = jaxcur.cur(A, 12)
print("Words:", ", ".join(vectorizer.get_feature_names_out()[d.cols]))
for row in d.rows[:4]:
    print("Passage:", passages[row][:85], "...")
print(
    f"C and R are sparse too, with {d.C.nnz} and {d.R.nnz} entries. Error: {d.info.rel_error:.3f}"
)
