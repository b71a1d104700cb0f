"""One self-contained HTML page about a pipeline, made from its manifests, attachments and `Stage.inspect`."""
