#include "engine/follower.h"

#include <vector>

#include "engine/fit.h"
#include "engine/orders.h"

namespace plait {

void follow(Backend& backend, const Model& model, Ranks& ranks) {
  const auto options = ranks.broadcast({}).take<EngineOptions>();
  const Fit fit = fit_to_device(backend, model, options, &ranks);
  std::vector<StepPlan> plans(Flight(fit.limits.stages, false).places());
  std::vector<std::vector<int32_t>> histories(fit.limits.seqs);
  for (std::vector<int32_t>& history : histories) history.reserve(fit.limits.length);
  Runner runner(backend, model, runner_options(fit, options, true));
  const Flight& flight = runner.flight();
  ranks.send(0, {});
  for (;;) {
    Message message = ranks.receive(0);
    const auto order = message.take<Order>();
    const bool answers = message.take<bool>();
    Message answer;
    std::optional<Message> news;
    switch (order) {
      case Order::kLaunch: {
        StepPlan& plan = plans[flight.place_of(flight.launched())];
        load_plan(message, plan, histories);
        runner.turn(&plan);
        break;
      }
      case Order::kTurn:
        runner.turn(nullptr);
        break;
      case Order::kAwaitDrafts:
        answer.put(runner.await_drafts());
        break;
      case Order::kFinish:
        load_steering(message, runner.steering());
        runner.finish();
        break;
      case Order::kRetire: {
        const StepPlan& plan = plans[flight.place_of(flight.retired())];
        StepReport report;
        const StepResults results = runner.retire(report);
        if (answers) save_results(results, plan, model.info().hidden, answer);
        if (plan.watch.has_news()) report.save(news.emplace());
        break;
      }
      case Order::kStop:
        return;
    }
    if (answers) ranks.send(0, answer);
    if (news) ranks.send(0, *news);
  }
}

}  // namespace plait
