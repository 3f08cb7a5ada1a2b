"""All that crosses ranks. A `Job` owns the state of a process group, and a `Binding` a layer's."""
