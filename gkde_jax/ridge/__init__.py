"""The default classifier: one kernel for all tasks, on anchors that are weighted by kernel ridge regression.

`summary` is its state, and `ward` merges neighbours within it. `metric` is the bandwidth matrix, `search`
chooses the kernel's settings, `regression` solves for the weights, and `predictor` scores samples.
`calibration` fits its `confidence` on the samples of `leave_one_out`.
`editing` corrects a summary, or joins two.
"""
