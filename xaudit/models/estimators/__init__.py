"""The adapter for scikit-learn, XGBoost, LightGBM and CatBoost estimators."""
