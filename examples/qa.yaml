# Extractive question answering, from SQuAD 1.1 or 2.0 JSON.
# Then, with a tab between the question and the passage:
#   clozeline predict reader $'Where was she born?\tAda Lovelace was born in London.'
name: qa
store: runs

stages:
  labelled: {uses: dataset, task: qa, train: data/train.json, test: data/test.json, split: {validation: 0.05}}
  base: {uses: load, source: google-bert/bert-base-uncased}
  reader: {uses: finetune, model: base, dataset: labelled, epochs: 2, length: 384, learning_rate: 5e-5, layer_decay: 0.9}
  score: {uses: evaluate, model: reader, dataset: labelled}
