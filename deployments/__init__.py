"""The local Prefect stack, deployments and the rules that bring a crashed run back."""
