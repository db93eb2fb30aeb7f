# Record in MLflow: at tracking.uri, else MLFLOW_TRACKING_URI, else outputs/mlflow.db.
enabled: true
