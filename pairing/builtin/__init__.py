"""The built-in job: a Llama-family decoder with tensor parallelism, sequence parallelism and ZeRO-1."""
