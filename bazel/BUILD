config_setting(
    name = "cuda",
    define_values = {"cuda": "true"},
    visibility = ["//custom_ops:__pkg__"],
)
