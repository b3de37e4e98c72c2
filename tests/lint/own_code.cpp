// A clang-tidy plugin that keeps the checks from walking system headers, where clang-tidy hides all that they find.
// A check still sees any system declaration that our code refers to.
#include <clang-tidy/ClangTidyCheck.h>
#include <clang-tidy/ClangTidyModule.h>
#include <clang-tidy/ClangTidyModuleRegistry.h>
#include <llvm/ADT/SetVector.h>

#include <algorithm>
#include <iterator>
#include <vector>

namespace {

using clang::Decl;
using clang::ast_matchers::MatchFinder;

bool is_ours(const Decl* decl) {
  const clang::SourceLocation place = decl->getLocation();
  return place.isValid() && !decl->getASTContext().getSourceManager().isInSystemHeader(place);
}

const clang::CXXRecordDecl* as_plain_class(const Decl* decl) {
  return decl->getLexicalDeclContext() != nullptr && decl->getLexicalDeclContext()->isFileContext()
             ? llvm::dyn_cast<clang::CXXRecordDecl>(decl)
             : nullptr;
}

/// Visits a declaration, and all that it holds if it is a namespace.
void for_each_within(Decl* decl, llvm::function_ref<void(Decl*)> visit) {
  visit(decl);
  if (llvm::isa<clang::TranslationUnitDecl, clang::NamespaceDecl, clang::LinkageSpecDecl>(decl))
    for (Decl* member : llvm::cast<clang::DeclContext>(decl)->decls()) for_each_within(member, visit);
}

/// Our declarations, and the few system ones whose walk can lead to a finding in ours.
std::vector<Decl*> scope_of(clang::TranslationUnitDecl* unit) {
  std::vector<Decl*> ours;
  std::ranges::copy_if(unit->noload_decls(), std::back_inserter(ours), is_ours);

  llvm::SetVector<Decl*> theirs;
  llvm::SmallPtrSet<const clang::IdentifierInfo*, 8> unused_classes;
  const auto note = [&](Decl* decl) {
    // The instances of a partial specialization are walked with its primary template.
    if (auto* partial = llvm::dyn_cast<clang::ClassTemplatePartialSpecializationDecl>(decl))
      theirs.insert(partial->getSpecializedTemplate()->getCanonicalDecl());
    else if (auto* variable = llvm::dyn_cast<clang::VarTemplatePartialSpecializationDecl>(decl))
      theirs.insert(variable->getSpecializedTemplate()->getCanonicalDecl());
    else if (const auto* record = as_plain_class(decl); record && !record->hasDefinition() && !record->isReferenced())
      unused_classes.insert(record->getIdentifier());
  };
  for (Decl* decl : ours) for_each_within(decl, note);
  // bugprone-forward-declaration-namespace looks for an unused declaration's name in every other namespace.
  if (!unused_classes.empty())
    for_each_within(unit, [&](Decl* decl) {
      if (const auto* record = as_plain_class(decl); record && unused_classes.contains(record->getIdentifier()))
        theirs.insert(decl);
    });
  std::ranges::remove_copy_if(theirs, std::back_inserter(ours), is_ours);
  return ours;
}

class OwnCode : public clang::tidy::ClangTidyCheck {
 public:
  using ClangTidyCheck::ClangTidyCheck;

  void registerMatchers(MatchFinder* finder) override {
    finder->addMatcher(clang::ast_matchers::decl().bind("decl"), this);
  }

  /// The unit is matched first, and the walk then copies its scope. From there on the scope only bounds what checks
  /// search by themselves, such as the parents of a statement in a function that ours calls, so it is widened again.
  void check(const MatchFinder::MatchResult& result) override {
    clang::TranslationUnitDecl* const unit = result.Context->getTranslationUnitDecl();
    const bool starts = result.Nodes.getNodeAs<Decl>("decl") == unit;
    if (starts)
      result.Context->setTraversalScope(scope_of(unit));
    else if (narrowed_)
      result.Context->setTraversalScope({unit});
    narrowed_ = starts;
  }

 private:
  bool narrowed_ = false;
};

class Module : public clang::tidy::ClangTidyModule {
  void addCheckFactories(clang::tidy::ClangTidyCheckFactories& factories) override {
    factories.registerCheck<OwnCode>("quantjit-own-code");
  }
};

const clang::tidy::ClangTidyModuleRegistry::Add<Module> kRegistration("quantjit", "Walks only the project's code");

}  // namespace
