"""Label-free fine-tuning: changes a prepared model's weights so that, rounded, it gives its old float outputs."""
