"""One module for each tool. Each has a class `Contender(model_folder, shape)` whose `prepare(row)` gives its `Work`."""
