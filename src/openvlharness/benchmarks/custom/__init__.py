"""Custom datasets: a user's own table or folder of files, evaluated as a benchmark."""
