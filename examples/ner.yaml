# Named entities. The files are CoNLL: a word and its tag on each line, and a blank line after each sentence.
# Then: clozeline predict tagger "Ada Lovelace was born in London."
name: ner
store: runs

stages:
  labelled:
    uses: dataset
    task: tagging
    train: data/train.conll
    validation: data/validation.conll
    test: data/test.conll
  base: {uses: load, source: google-bert/bert-base-cased}
  tagger: {uses: finetune, model: base, dataset: labelled, epochs: 5, patience: 3, learning_rate: 5e-5}
  score: {uses: evaluate, model: tagger, dataset: labelled}
