"""Find that latitude and longitude act together on California's house prices.

python examples/housing_interactions.py california_housing.csv
"""

import argparse

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import train_test_split

import xaudit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a CSV file with the column median_house_value")
X = pd.read_csv(parser.parse_args().data).select_dtypes("number")
y = X.pop("median_house_value")
X_train, X_test, y_train, _ = train_test_split(X, y, test_size=200, random_state=0)
model = HistGradientBoostingRegressor(random_state=0).fit(X_train, y_train)

result = xaudit.audit(
    model,
    X_test,
    background=X_train[:200],
    methods="shap_interactions",
    checks=["fidelity", "stability", "model_randomization"],
    rosenfeld=False,
)
print(result)

explanation = result.explanations["shap_interactions"]
names = explanation.feature_names
# A pair's value is divided between its two entries.
magnitudes = pd.DataFrame(2 * np.abs(explanation.interaction_values).mean(axis=0), names, names)
strengths = magnitudes.where(np.triu(np.ones(magnitudes.shape, bool), 1)).stack().nlargest(3)
print(f"The strongest pairs, by mean magnitude in dollars:\n{strengths.round().to_string()}")
xaudit.plot(explanation, kind="interactions").savefig("interactions.png")
