"""The MLflow record and the HTML report."""
