# What does ELMo add to a BiLSTM tagger on word vectors? Change the paths.
# Then: clozeline predict elmo "She sat on the bank of the river."
name: elmo
store: runs

stages:
  labelled: {uses: dataset, task: tagging, train: data/train.conll, validation: data/validation.conll, test: data/test.conll}
  corpus: {uses: ingest, sources: [{path: data/corpus}], exclude: [labelled]}
  words: {uses: vocab, corpus: corpus, kind: word, lowercase: false}
  vectors: {uses: embed, corpus: corpus, vocab: words}
  both-ways: {uses: shard, corpus: corpus, vocab: words, objective: causal, direction: both, length: 32}
  elmo: {uses: pretrain, shards: both-ways, family: elmo, size: mini}

  plain: {uses: finetune, model: vectors, dataset: labelled, dropout: 0.3}
  with-elmo: {uses: finetune, model: elmo, vectors: vectors, dataset: labelled, dropout: 0.3}
  score: {uses: evaluate, model: with-elmo, baseline: plain, dataset: labelled}
