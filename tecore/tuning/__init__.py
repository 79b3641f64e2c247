"""The autotuner behind `tecore tune`.

`tasks` says what to tune and `tuner` runs the searches. `search` picks configs from a `space`,
`candidates` compiles them, a `machine` checks and times them, and `verdict` reads the times.
"""
