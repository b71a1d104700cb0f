# Public models on public sets, for comparison with published scores. docs/data.md says what data/ holds.
name: published
store: runs

stages:
  uncased: {uses: load, source: google-bert/bert-base-uncased}
  chinese: {uses: load, source: google-bert/bert-base-chinese}

  sst2: {uses: dataset, train: data/sst2/train.tsv.gz, test: data/sst2/dev.tsv, text: text_a}
  sst2-model:
    uses: finetune
    model: uncased
    dataset: sst2
    epochs: 1
    batch_size: 64
    resources: {cpus: 1, micro_batch_size: 64}
  sst2-score: {uses: evaluate, model: sst2-model, dataset: sst2, resources: {cpus: 1}}

  mrpc:
    uses: dataset
    train: data/mrpc/msr_paraphrase_train.txt.gz
    test: data/mrpc/msr_paraphrase_test.txt.gz
    text: ["#1 String", "#2 String"]
    label: Quality
  mrpc-model: {uses: finetune, model: uncased, dataset: mrpc, resources: &one-core {cpus: 1, micro_batch_size: 32}}
  mrpc-score: {uses: evaluate, model: mrpc-model, dataset: mrpc, resources: {cpus: 1}}

  waimai: {uses: dataset, train: data/waimai/waimai_10k.csv.gz, text: review, split: {validation: 0.03, test: 0.15}}
  waimai-model: {uses: finetune, model: chinese, dataset: waimai, epochs: 1, length: 128, resources: *one-core}
  waimai-score: {uses: evaluate, model: waimai-model, dataset: waimai, resources: {cpus: 1}}

  cased: {uses: load, source: google-bert/bert-base-cased}
  conll: {uses: dataset, task: tagging, train: data/conll2003/eng.train.gz, test: data/conll2003/eng.testb.gz}
  conll-model: {uses: finetune, model: cased, dataset: conll, epochs: 2, learning_rate: 5e-5, resources: *one-core}
  conll-score: {uses: evaluate, model: conll-model, dataset: conll, resources: {cpus: 1}}

  ner: {uses: load, source: dslim/bert-base-NER}
  ner-score: {uses: evaluate, model: ner, dataset: conll, resources: {cpus: 1}}

  minilm: {uses: load, source: sentence-transformers/all-MiniLM-L6-v2}
  squad:
    uses: dataset
    task: qa
    train:
      path: &squad data/squad2_half_dev/dev-v2.0.json.gz
      where: {title: [
        Normans, Computational_complexity_theory, Huguenot, 1973_oil_crisis, European_Union_law,
        Packet_switching, Yuan_dynasty, Immune_system, Scottish_Parliament, Imperialism, Warsaw,
        French_and_Indian_War]}
    test:
      path: *squad
      where: {title: [
        Steam_engine, Harvard_University, Islamism, Force]}
  squad-untuned: {uses: finetune, model: minilm, dataset: squad, steps: 0, length: 384, resources: {cpus: 1}}
  squad-model:
    uses: finetune
    model: minilm
    dataset: squad
    epochs: 2
    length: 384
    batch_size: 16
    learning_rate: 1.5e-4
    resources: {cpus: 1}
  squad-score: {uses: evaluate, model: squad-model, baseline: squad-untuned, dataset: squad, resources: {cpus: 1}}

  gpt2: {uses: load, source: openai-community/gpt2}
  wikitext:
    uses: ingest
    sources: [{path: data/wikitext2/valid.txt.gz, documents: file}]
    strip_markup: false
    split: {validation: 0}
  wikitext-rows: {uses: shard, corpus: wikitext, vocab: gpt2, objective: causal, length: 1024}
  gpt2-score: {uses: evaluate, model: gpt2, shards: wikitext-rows, split: train, resources: {cpus: 1}}

  # Does adapting to takeaway reviews help, with 300 labels?
  reviews: {uses: ingest, sources: [{path: data/waimai/waimai_10k.csv.gz, text: review}], exclude: [waimai]}
  review-masks: {uses: shard, corpus: reviews, vocab: chinese, whole_words: true, nsp: false, mask_rate: 0.15}
  adapted: {uses: pretrain, init: chinese, shards: review-masks, steps: 80, batch_size: 16, resources: {cpus: 1}}
  before:
    uses: finetune
    model: chinese
    <<: &few-labels
      dataset: waimai
      train_rows: 300
      seeds: 3
      length: 128
      batch_size: 16
      validation_rows: 64
      resources: {cpus: 1}
  after: {uses: finetune, model: adapted, <<: *few-labels}
  adaptation-score: {uses: evaluate, model: after, baseline: before, dataset: waimai, resources: {cpus: 1}}

  enwiki: {uses: ingest, sources: [{path: data/enwiki/*/*}], strip_markup: true, split: {validation: 0.03, test: 0.005}}
  enwiki-masks: {uses: shard, corpus: enwiki, vocab: uncased, draws: 1}
  next-sentence-score: {uses: evaluate, model: uncased, shards: enwiki-masks}
