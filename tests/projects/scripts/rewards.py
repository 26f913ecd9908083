def by_length(completions, **_):
    return [float(len(one)) for one in completions]
