"""Which 6 of 30 measurements of a tumour stand for them all, and do they still diagnose it?

The Wisconsin diagnostic data (Wolberg, Street and Mangasarian; CC BY 4.0) ship with scikit-learn.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxcur

table, benign = load_breast_cancer(return_X_y=True, as_frame=True)
standard = (table - table.mean()) / table.std()  # or the largest units would win

d = jaxcur.cur(standard, 6)
print("Measurements:", ", ".join(d.col_labels))
print("Patients:", d.row_labels)

selectors = {
    "all 30": "passthrough",
    "6 that explain the others": jaxcur.sklearn.CURSelector(6),
    "6 that explain the diagnosis": jaxcur.sklearn.CURSelector(6, supervised=True),
}
for name, selector in selectors.items():
    model = make_pipeline(StandardScaler(), selector, LogisticRegression())
    print(f"Accuracy with {name}: {cross_val_score(model, table, benign).mean():.1%}")

_, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
jaxcur.plot.leverage(jaxcur.leverage_scores(standard, 6), table.columns, left)
jaxcur.plot.error_curve(standard, [2, 6, 12], right)
plt.savefig("table.png", dpi=110)
