# Record nothing in MLflow. The manifest is written all the same.
enabled: false
